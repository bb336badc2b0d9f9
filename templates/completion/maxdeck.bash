_maxdeck() {
  local line=${COMP_LINE:0:COMP_POINT} word key=
  # bash replaces only what follows the last = or :, so that part is taken off each candidate.
  [[ ${line##* } == *[=:]* ]] && key=${line##* } && key=${key%"${key##*[=:]}"}
  COMPREPLY=()
  while IFS= read -r word; do
    word=${word#"$key"}
    [[ $2 == '~/'* ]] && printf -v word '~/%q' "${word#'~/'}" || printf -v word %q "$word"
    COMPREPLY+=("$word")
  done < <("$1" complete -- "$line" 2>/dev/null)
  [[ ${COMPREPLY[0]} == *[=/] ]] && compopt -o nospace
  return 0
}
complete -F _maxdeck maxdeck
