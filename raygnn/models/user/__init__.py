"""Import a user's model, ship it to the trainers, and call its `forward`."""
