"""A table of named components, to which the package and its plugins add in the same way."""

import contextlib
import dataclasses
import difflib
import inspect
import os
import re
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any, Generic, TypeVar

from swin_flax.core.errors import UserError
from swin_flax.core.plugins import load_installed_plugins, translate_errors

Component = TypeVar("Component")
Decorated = TypeVar("Decorated")


@dataclasses.dataclass(frozen=True)
class Registration(Generic[Component]):
    """A component, and the code that registered it."""

    component: Component
    description: str  # As in "the backbone 'tiny_conv'".
    interface: str
    file: str
    is_built_in: bool
    is_interactive: bool  # From a notebook or a prompt.

    def translate_errors(self) -> contextlib.AbstractContextManager[None]:
        """Raises any exception of a plugin as a `UserError` that names its file and the expected interface."""
        if self.is_built_in:
            return contextlib.nullcontext()
        return translate_errors(self.file, f"{self.description} failed", f"Expected {self.interface}.")

    def can_replace(self, other: "Registration[Component]") -> bool:
        """Whether this is the definition `other`, run again, rather than a second one of the same name."""
        if other.is_built_in:
            return False
        new, old = ((os.path.realpath(each.file), getattr(each.component, "__name__", None)) for each in (self, other))
        return new == old or self.is_interactive or other.is_interactive


class Registry(Collection[str], Generic[Component]):
    """The components of one category. Names are case-insensitive, and iteration yields them in lower case.

    Args:
        category: The noun for a component in messages, such as "backbone".
        interface: What a plugin must register, as a noun phrase that follows "Expected".
        is_valid: Tests a component when it is registered.
    """

    def __init__(self, category: str, interface: str, is_valid: Callable[[Any], bool] = callable) -> None:
        self._category, self._interface, self._is_valid = category, interface, is_valid
        self._registrations: dict[str, Registration[Component]] = {}

    def register(self, name: str) -> Callable[[Decorated], Decorated]:
        """Returns a decorator that registers its argument as `name`, and returns it unchanged.

        Raises:
            UserError: `name` is invalid or belongs to another component, or the component is invalid.
        """
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name):
            raise UserError(
                f"The {self._category}'s name must be a string of letters, digits, '_', '.' and '-', as in "
                f'@register_{self._category}("my_{self._category}"), and is {name!r}.'
            )

        def add_component(component: Any) -> Any:
            caller = sys._getframe(1)
            registration = Registration(
                component,
                f"the {self._category} {name!r}",
                self._interface,
                caller.f_code.co_filename,
                is_built_in=caller.f_globals.get("__name__", "").startswith(("swin_flax.", "input_pipeline.")),
                is_interactive="__file__" not in caller.f_globals,
            )
            if not self._is_valid(component):
                raise UserError(f"The {self._category} {name!r} is {component!r}. Expected {self._interface}.")
            if (previous := self._registrations.get(name.lower())) and not registration.can_replace(previous):
                owner = "built in" if previous.is_built_in else f"already registered by {previous.file}"
                raise UserError(f"The {self._category} {name!r} is {owner}. Choose another name.")
            self._registrations[name.lower()] = registration
            return component

        return add_component

    def resolve(self, name: str) -> Registration[Component]:
        """Returns the registration of `name`. Only an unknown name loads the installed plugins.

        Raises:
            UserError: Nothing is registered as `name`.
        """
        if name not in self:
            load_installed_plugins()
        if name not in self:
            matches = difflib.get_close_matches(name, list(self), 1)
            raise UserError(
                f"There is no {self._category} named {name!r}. {f'Did you mean {matches[0]}? ' if matches else ''}"
                f"If a plugin defines it, add --plugin FILE_OR_MODULE, or in Python import it. "
                f"Otherwise choose one of {', '.join(self)}."
            )
        return self._registrations[name.lower()]

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name.lower() in self._registrations

    def __iter__(self) -> Iterator[str]:
        return iter(self._registrations)

    def __len__(self) -> int:
        return len(self._registrations)


def select_arguments(function: Callable[..., Any], **arguments: Any) -> dict[str, Any]:
    """Returns the optional `arguments` for which `function` has a parameter of the same name."""
    parameters = inspect.signature(function).parameters
    return {name: value for name, value in arguments.items() if name in parameters}
