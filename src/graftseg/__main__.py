from graftseg.cli import main

main()
