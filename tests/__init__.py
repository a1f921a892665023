"""A regular package, since a `tests` package among the installed ones would otherwise hide this folder."""
