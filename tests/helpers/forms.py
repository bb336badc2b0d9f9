"""Shortcuts for the tests of screens that have a form."""

from textual import events

from screens import LARGE, SMALL, assert_snapshot


async def type_text(user, text):
    """Types in one burst. The pilot would wait for an idle app after each key."""
    for character in text:
        user.app.post_message(events.Key(character, character))
    await user.pilot.pause()


async def assert_both_sizes(user, name, **options):
    """Compares the screen with its snapshots at 160x45 and at 80x24, and leaves it at that size."""
    for size in (LARGE, SMALL):
        await user.pilot.resize_terminal(*size)
        await assert_snapshot(user, name, **options)
