"""Users' tables and files. All of it is private: `winordx.datasets` re-exports `from_frame`."""

__all__: list[str] = []
