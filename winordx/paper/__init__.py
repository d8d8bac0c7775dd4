"""The experiments behind the papers' tables and figures. All of it is private."""

__all__: list[str] = []
