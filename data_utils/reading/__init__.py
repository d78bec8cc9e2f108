"""From a data path to groups, as written. No media is opened here."""
