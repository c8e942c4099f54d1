from blockc.cli import main

main()
