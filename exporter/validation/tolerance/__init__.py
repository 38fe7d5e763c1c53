"""How far a result may be from eager's, and why."""
