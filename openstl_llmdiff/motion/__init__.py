"""How the air moves: optical flow, advection and correlated noise."""
