"""The live window and the alarm sound, through pygame."""

import contextlib
import logging
import math
import os
import sys
from types import ModuleType
from typing import Any

import numpy as np

from input_pipeline.media.pixels import Image
from swin_flax.core.errors import UserError
from swin_flax.realtime.records import FrameResult

logger = logging.getLogger(__name__)

_SAMPLE_RATE = 22_050
# (cause, level) -> (frequency in Hz, period in seconds). The cause sets the pitch, and each level is higher and faster.
_SOUNDS = {
    (cause, level): (frequency * 1.12 ** (level - 1), period)
    for cause, frequency, periods in (
        ("closure", 1000, (0.4, 0.25, 0.14)),
        ("distraction", 700, (1.2, 0.6, 0.25)),
        ("unobserved", 500, (4.0, 1.2, 0.4)),
    )
    for level, period in enumerate(periods, 1)
}
_MAX_TONE_SECONDS, _MAX_TONE_FRACTION = 0.24, 0.6  # Of each period.


def _import_pygame() -> ModuleType | None:
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    try:
        import pygame
    except ImportError:
        return None
    return pygame


class Window:
    def __init__(self) -> None:
        pygame = _import_pygame()
        if pygame is None:
            raise UserError("--show needs pygame. Install it with `pip install pygame-ce`, or use --video-out.")
        self._pygame = pygame
        try:
            pygame.display.init()
            # Without a display, SDL falls back to an offscreen driver and raises no error.
            has_display = pygame.display.get_driver() not in ("offscreen", "dummy") or "SDL_VIDEODRIVER" in os.environ
        except pygame.error:
            has_display = False
        if not has_display:
            raise UserError("--show needs a display, and there is none. Use --video-out instead.")
        pygame.display.set_caption("swin-flax monitor: a research tool, not a safety device (Q quits)")

    def show_image(self, image: Image) -> bool:
        """Returns False once the user has closed the window."""
        pygame, size = self._pygame, image.shape[1::-1]
        screen = pygame.display.get_surface()
        if screen is None or screen.get_size() != size:
            screen = pygame.display.set_mode(size)
        screen.blit(pygame.image.frombuffer(image.tobytes(), size, "RGB"), (0, 0))
        pygame.display.flip()
        return not any(
            event.type == pygame.QUIT or (event.type == pygame.KEYDOWN and event.key in (pygame.K_q, pygame.K_ESCAPE))
            for event in pygame.event.get()
        )

    def close(self) -> None:
        self._pygame.display.quit()


class AlarmPlayer:
    """Beeps while an alert's cause lasts, and chimes while the driver is unobserved. SDL plays in its own thread."""

    def __init__(self) -> None:
        self._sounds: dict[tuple[str, int], Any] = {}
        self._current: tuple[str, int] | None = None
        self._bell_time = -math.inf
        if pygame := _import_pygame():
            with contextlib.suppress(pygame.error):
                pygame.mixer.init(_SAMPLE_RATE, size=-16, channels=1, allowedchanges=0)
                self._sounds = {name: pygame.mixer.Sound(buffer=_synthesize_tone(*_SOUNDS[name])) for name in _SOUNDS}
        if not self._sounds:
            logger.warning("The alarm uses the terminal bell. Audio output needs pygame-ce and an audio device.")

    def write_result(self, result: FrameResult) -> None:
        name = _select_sound(result)
        if name != self._current:
            self.close()
            self._current, self._bell_time = name, -math.inf
            if name in self._sounds:
                self._sounds[name].play(loops=-1)
        if name and not self._sounds and result.time - self._bell_time >= _SOUNDS[name][1]:
            self._bell_time = result.time
            print("\a", end="", file=sys.stderr, flush=True)

    def close(self) -> None:
        for sound in self._sounds.values():
            sound.stop()


def _select_sound(result: FrameResult) -> tuple[str, int] | None:
    if result.alert_cause:
        cause = result.alert_cause if (result.alert_cause, 1) in _SOUNDS else "unobserved"
        return cause, result.alert_level
    return ("unobserved", 1) if result.is_unobserved else None


def _synthesize_tone(frequency: float, period: float) -> bytes:
    times = np.arange(round(period * _SAMPLE_RATE)) / _SAMPLE_RATE
    is_audible = times < min(_MAX_TONE_SECONDS, _MAX_TONE_FRACTION * period)
    return (30_000 * np.sin(2 * np.pi * frequency * times) * is_audible).astype(np.int16).tobytes()
