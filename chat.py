"""A conversation to ids and a loss mask."""


class Refused(ValueError):
    """The template cannot lay out this conversation, though it may suit others."""
