"""Results and their figures. All of it is private."""

__all__: list[str] = []
