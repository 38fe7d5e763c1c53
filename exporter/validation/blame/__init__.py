"""After a mismatch: find the first op that departs from eager, and the stage of the export that made it so."""
