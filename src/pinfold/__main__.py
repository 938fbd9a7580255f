from pinfold.cli import main

main()
