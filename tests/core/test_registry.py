import sys

import pytest

from swin_flax.core import plugins
from swin_flax.core.errors import UserError
from swin_flax.core.registry import Registry

PLUGIN = "import builtins\n\n\n@builtins.WIDGETS.register('Mine')\ndef compute_mine():\n    return {}\n"


@pytest.fixture
def widgets(monkeypatch, tmp_path):
    """A registry that plugin files reach as `builtins.WIDGETS`."""
    registry = Registry("widget", "a function")
    monkeypatch.setattr("builtins.WIDGETS", registry, raising=False)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(plugins, "_loaded_plugins", {})
    monkeypatch.chdir(tmp_path)
    plugins.load_installed_plugins.cache_clear()
    return registry


def test_registry_replaces_rerun_definition_and_refuses_second_file(widgets, tmp_path):
    for value in (1, 2):
        (tmp_path / "first.py").write_text(PLUGIN.format(value))
        plugins.load_plugin("first.py")
        assert widgets.resolve("MINE").component() == value
    (tmp_path / "second.py").write_text(PLUGIN.format(3))
    with pytest.raises(UserError, match=r"second.py, line 4: .* already registered by .*first.py"):
        plugins.load_plugin("second.py")
    assert plugins.get_loaded_plugins() == (str(tmp_path / "first.py"),)


def test_registry_replaces_notebook_definition_but_not_built_in(widgets):
    for value in (1, 2):
        exec(compile(PLUGIN.format(value), f"cell{value}", "exec"), {"__name__": "__main__"})
    assert widgets.resolve("mine").component() == 2
    exec(PLUGIN.format(3), {"__name__": "swin_flax.widgets"})
    with pytest.raises(UserError, match="is built in"):
        exec(PLUGIN.format(4), {"__name__": "__main__"})


def test_registry_rejects_invalid_name_and_component(widgets):
    with pytest.raises(UserError, match=r'@register_widget\("my_widget"\)'):
        widgets.register(len)
    with pytest.raises(UserError, match=r"'three' is 3\. Expected a function"):
        widgets.register("three")(3)


def test_resolve_loads_entry_points_only_for_unknown_name(widgets, tmp_path):
    (tmp_path / "installed_widgets.py").write_text(PLUGIN.format(5))
    (metadata := tmp_path / "installed_widgets-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: installed-widgets\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[swin_flax.plugins]\nwidgets = installed_widgets\n")
    sys.path.append(str(tmp_path))
    widgets.register("known")(len)
    widgets.resolve("known")
    assert list(widgets) == ["known"]
    assert widgets.resolve("mine").component() == 5
    with pytest.raises(UserError, match=r"Did you mean mine\? .*--plugin"):
        widgets.resolve("mien")


def test_load_plugin_imports_module_and_siblings(widgets, tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/widget_constants.py").write_text("VALUE = 6")
    (tmp_path / "widget_module.py").write_text("from widget_constants import VALUE\n" + PLUGIN.format("VALUE"))
    (tmp_path / "code/plugin.py").write_text("import widget_constants")
    plugins.load_plugin(tmp_path / "code/plugin.py")
    plugins.load_plugin("widget_module")
    assert widgets.resolve("mine").component() == 6


@pytest.mark.parametrize(
    ("plugin", "source", "message"),
    [
        ("broken.py", "\n1 / 0", r"broken.py, line 2: .*ZeroDivisionError"),
        ("broken", "\n1 / 0", r"broken.py, line 2: .*ZeroDivisionError"),
        ("broken.py", "def", r"broken.py: .*SyntaxError.*line 1"),
        ("broken.py", "raise SystemExit(0)", r"broken.py, line 1: .*SystemExit"),
        ("missing.py", "", "neither a Python file nor"),
        ("missing", "", "No module named 'missing'"),
    ],
)
def test_load_plugin_names_file_and_cause(widgets, tmp_path, plugin, source, message):
    (tmp_path / "broken.py").write_text(source)
    with pytest.raises(UserError, match=message):
        plugins.load_plugin(plugin)
