"""The output heads of the joint network."""
