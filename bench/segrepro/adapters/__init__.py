"""Networks and outside models behind the protocols."""
