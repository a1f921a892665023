"""Choose the progress display: a notebook's cell, or the terminal."""

import sys

from raygnn.reporting.progress import Display


def open_display() -> Display:
    if "ipykernel" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel"):
        from raygnn.reporting.cell_display import CellDisplay

        return CellDisplay()
    return Display()
