from maxdeck.cli.main import main

main()
