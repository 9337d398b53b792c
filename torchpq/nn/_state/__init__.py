"""What every module shares: settings, all-or-nothing changes, state dicts and pickles."""
