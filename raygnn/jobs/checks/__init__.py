"""What is checked and decided once there is a store, before any worker starts."""
