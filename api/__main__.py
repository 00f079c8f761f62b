from gapfit.cli.main import main

main()
