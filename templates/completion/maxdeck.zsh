_maxdeck() {
  local -a found
  found=(${(f)"$(${words[1]} complete -- "${words[1,CURRENT]}" 2>/dev/null)"})
  compadd -S '' -- ${(M)found:#*[=/]}
  compadd -- ${found:#*[=/]}
}
(( $+functions[compdef] )) || { autoload -Uz compinit && compinit }
compdef _maxdeck maxdeck
