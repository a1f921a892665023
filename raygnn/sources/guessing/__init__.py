"""What `raygnn init` guesses from the names and the values of tables' columns."""
