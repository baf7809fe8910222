"""Tables, figures, claims and the regression gate, from the store alone."""
