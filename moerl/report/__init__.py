"""`moerl report`: one offline HTML page about one run or several.

Begin at page.py, which gathers the data. page.js draws it in the browser, and page.html holds the style.
"""
