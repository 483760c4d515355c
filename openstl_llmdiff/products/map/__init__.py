"""The forecast as one HTML file: its layers, its coasts, and the page with its script."""
