"""WinIT. Its public name is `winordx.WinIT`."""

__all__: list[str] = []
