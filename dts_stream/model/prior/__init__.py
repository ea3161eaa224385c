"""What can be learned of a group of channels in closed form, with no gradient step."""
