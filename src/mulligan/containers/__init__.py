"""Running a command in its `image` on this machine, through Docker's command line or Podman's."""
