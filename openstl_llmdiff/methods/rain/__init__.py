"""The shipped model: one network pass for each lead time, on any radar's grid and time step."""
