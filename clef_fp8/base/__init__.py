"""What every other folder uses: errors, warnings, options, the log, threads and JSON."""
