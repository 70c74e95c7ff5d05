"""Groups of `config.json` keys that several families spell alike."""
