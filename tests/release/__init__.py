"""Today's daemon and client beside those of a release. `make test-release` runs these."""
