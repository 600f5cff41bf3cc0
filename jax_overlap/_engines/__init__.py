"""The engines that run a call, and the choice between them."""
