"""mmengine hooks: the weights that a run keeps, when it saves, and what it shows."""
