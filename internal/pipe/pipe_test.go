package pipe

import (
	"testing"

	"github.com/bloomsync/bloomsync/internal/expect"
	"github.com/bloomsync/bloomsync/internal/fault"
	"github.com/bloomsync/bloomsync/internal/redistest"
)

func TestErrorsThatRedis62WrapsKeepTheirKind(t *testing.T) {
	const wrapping = "ERR Error running script (call to f_2597e057): @user_script:1: @user_script: 1: "
	rdb := redistest.Start(t).Client()
	for text, want := range map[string]error{
		"-READONLY You can't write against a read only replica.":             fault.ErrTryAgain,
		"-OOM command not allowed when used memory > 'maxmemory'.":           fault.ErrTryAgain,
		"The user executing the script can't run this command or subcommand": fault.ErrRefused,
	} {
		reply := rdb.Eval(t.Context(), "return redis.error_reply(ARGV[1])", nil, wrapping+text).Err()
		expect.Error(t, Classify(t.Context(), reply), want)
	}
}

func TestClassify_IgnoresCodesInsideMessage(t *testing.T) {
	rdb := redistest.Start(t).Client()
	for _, text := range []string{
		"NOPERM User BLOOM has no permissions to run the 'eval' command",
		"NOPERM No permissions to access the 'BUSY LOADING WRONGTYPE Operation -READONLY You can't write against a read only replica' key",
		"ERR unknown command 'OOM ', with args beginning with:",
	} {
		reply := rdb.Eval(t.Context(), "return redis.error_reply(ARGV[1])", nil, text).Err()
		expect.Error(t, Classify(t.Context(), reply), fault.ErrRefused)
		if WrongType(reply) {
			t.Errorf("%q was classified as WRONGTYPE", text)
		}
	}
}
