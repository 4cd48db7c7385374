#!/bin/sh
# Sets a team of two up on a podlease server. Run it with PODLEASE_URL and an administrator's PODLEASE_TOKEN.
# Each person's token goes into a file that only you can read, for you to pass on.
set -eu
umask 077
set -o noclobber  # A second run must not overwrite a token, which is shown only once.

podlease users add ada --monthly-budget 200 --max-pods 4 > ada.env
podlease users add grace --admin > grace.env
podlease users list
