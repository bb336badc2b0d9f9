complete --command maxdeck --no-files --arguments '(maxdeck complete -- (commandline --cut-at-cursor --current-process))'
