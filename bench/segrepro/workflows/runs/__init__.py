"""`segrepro runs`: list, clean, export and import what a store holds. None of it needs torch."""
