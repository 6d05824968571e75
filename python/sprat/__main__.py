from sprat.cli.main import main

raise SystemExit(main())
