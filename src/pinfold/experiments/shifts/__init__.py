"""A shift in the values of an output field: suspecting it from counts, and finding its cause."""
