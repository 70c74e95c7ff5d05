"""From a dense model and some text to a sparse export and its report, with the settings derived."""
