from monumenta.cli import main

main()
