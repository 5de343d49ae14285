"""The local web server and the page on which reviewers grade nuclei."""
