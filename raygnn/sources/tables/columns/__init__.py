"""Interpret a table's columns as numbers, dates, categories, features, labels and splits."""
