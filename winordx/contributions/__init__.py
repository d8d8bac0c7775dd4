"""Contributions. Its public name is `winordx.Contributions`."""

__all__: list[str] = []
