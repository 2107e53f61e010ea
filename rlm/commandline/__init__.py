"""The flags and the output that all subcommands share, whoever declares them."""
