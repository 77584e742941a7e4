from stepstats.cli import main

main()
