"""The captured program: its statements, its symbolic numbers, and what is known about them."""
