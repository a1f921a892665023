"""The step schedule, neighbour sampling and feature gathering."""
