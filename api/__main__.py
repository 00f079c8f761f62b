from gapfit.cli.entry import main

main()
