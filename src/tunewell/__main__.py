from tunewell.cli import main

main()
