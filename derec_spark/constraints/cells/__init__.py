"""Rules that restrict the candidates of a cell while it is sampled. Each module has one type of rule."""
