"""An attempt's command."""

from mulligan.integrations.submitit.worker import main

if __name__ == "__main__":
    raise SystemExit(main())
